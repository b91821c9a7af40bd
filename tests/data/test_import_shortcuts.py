"""What makes an import fast does not change what it gives."""

import random
import sys

from nanochat.data import leaks
from nanochat.data.pieces import Pieces, cut
from nanochat.data.tokenizer import Tokenizer

SPACES = [character for character in map(chr, range(sys.maxunicode + 1)) if character.isspace()]


def test_a_copy_is_cut_out_whatever_its_script_and_white_space(tmp_path):
    rng = random.Random(0)
    words = ["fern", "3.14", "Zoë", "山川", "草木", "“so”", "а́ист", "e.g", "🦉", "why?not"]
    originals = []
    copies = []
    for space in SPACES:
        sentences = [rng.choices(words, k=12) for _ in range(4)]
        endings = rng.choices([". ", "! ", "? ", "。", "！", "？", "\n"], k=4)
        between_words = " " if space == "\n" else space
        originals.append("".join(" ".join(each) + end for each, end in zip(sentences, endings, strict=True)))
        copy = "".join(between_words.join(each) + end + space for each, end in zip(sentences, endings, strict=True))
        copies.append(f"Before. {copy}After.")
    pieces = Pieces(tmp_path)
    pieces.add(originals, 6000, is_validation=True)
    pieces.add(copies, 6000)
    found = leaks.Leaks(pieces, lambda piece: piece.is_validation)
    kept = [found.without_copies(piece) for piece in pieces.in_order() if not found.is_held_out(piece)]
    assert kept == ["Before. After."] * len(SPACES)


def test_text_takes_about_its_own_size_on_disk_in_any_script(tmp_path):
    texts = ["слово\u2028山川\r" * 200, "word " * 200]
    pieces = Pieces(tmp_path)
    pieces.add(texts, 6000)
    assert sum(path.stat().st_size for path in tmp_path.glob("bucket-*")) < 1.1 * len("".join(texts).encode())
    assert sorted(piece.text for piece in pieces.shuffled()) == sorted(texts)


def test_a_piece_ends_after_the_last_sentence_that_fits():
    assert list(cut("One. Two 3.5 ok! Three", 16)) == ["One. Two 3.5 ok!", "Three"]
    assert list(cut("山川。草木？ 山川草木", 7)) == ["山川。草木？", " 山川草木"]


def test_a_truncated_tokenizer_is_the_one_trained_for_that_size():
    rng = random.Random(0)
    texts = [" ".join("".join(rng.choices("abcdeé", k=5)) for _ in range(300))]
    large = Tokenizer.train(texts, 400)
    assert large.truncated(300).digest == Tokenizer.train(texts, 300).digest
    assert large.truncated(500).digest == large.digest
