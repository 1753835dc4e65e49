"""Biases a beam search towards the user's text: hotwords, and an n-gram language model.

Both score the characters of a hypothesis and not its tokens, so they work with any vocabulary.

- `options.py` has the keys of [decode].
- `spelling.py` turns tokens, hotwords and the language model's words into comparable text.
- `hotwords.py` reads the hotwords, and finds them in a growing text.
- `ngram_file.py` opens a language model, and `ngram.py` scores a growing text with it.
- `bias.py` joins the two scorers for the CTC and transducer searches.
"""
