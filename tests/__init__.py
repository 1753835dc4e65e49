import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before anything imports the hub's client
