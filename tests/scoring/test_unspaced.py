from accel_asr.scoring import join


def test_texts_are_joined_with_a_space_unless_their_script_has_none():
    assert join(["one", "", "two"]) == "one two" and join(["你好。", "世界", "OK"]) == "你好。世界 OK"
