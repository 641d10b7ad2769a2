import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from broadloom.generation.transcript import Transcript
from tests.text.folders import load, write_folder


def pieces(tokenizer, prompt, tokens, stops=()):
    transcript, shown = Transcript(tokenizer, prompt, stops), []
    for token in tokens:
        if not transcript.stopped:
            shown.append(transcript.add(token))
    shown.append(transcript.close())
    assert "".join(shown) == transcript.text
    return [piece for piece in shown if piece]


@pytest.mark.parametrize(
    ("data", "stops", "expected"),
    [
        ("é🙂a".encode(), [], ["é", "🙂", "a"]),
        (b"a\xf0\x9f", [], ["a", "\ufffd"]),
        (b"\xffab", [], ["\ufffda", "b"]),
        (b"aENxEENDb", ["END"], ["a", "ENx", "E"]),
        (b"aEN", ["END"], ["a", "EN"]),
        (b"xabc", ["bc", "abc"], ["x"]),
    ],
)
def test_no_half_character_and_no_part_of_a_stop_string_is_shown(data, stops, expected):
    assert pieces(load("bytes"), [*"日本".encode()], [*data], stops) == expected


def test_spaces_and_byte_fallback_survive_a_sentencepiece_decoder(tmp_path):
    vocabulary = ["</s>", "▁one", "▁two", "<0xC3>", "<0xA9>", "<0x0A>"]
    saved = Tokenizer(models.WordLevel({token: id for id, token in enumerate(vocabulary)}, "</s>"))
    saved.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    saved.decoder = decoders.Sequence(steps)
    assert pieces(load(write_folder(tmp_path, saved)), [1], [2, 5, 3, 4, 1]) == [" two", "\n", "é", " one"]
