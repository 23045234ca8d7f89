"""From a tree over words to one over a tokenizer's pieces."""

from collections.abc import Sequence

Span = Sequence[int]


def piece_parents(words: Sequence[Span], parents: Sequence[int], pieces: Sequence[Span]) -> list[int]:
    """Words and pieces are given by their start and end in one text. A root word is its own parent.

    A word's first piece takes the word's place in the tree, and its other pieces hang from that one. A word
    without a piece is skipped. Roots, and pieces that lie in no word, get -1.
    """

    def ancestors(word: int) -> list[int]:
        found = []
        while parents[word] != word:
            found.append(word := parents[word])
        return found

    covered = [
        [word for word, (first, last) in enumerate(words) if max(start, first) < min(end, last)]
        for start, end in pieces
    ]
    first_piece: dict[int, int] = {}
    for piece, its_words in enumerate(covered):
        for word in its_words:
            first_piece.setdefault(word, piece)
    result = []
    for piece, its_words in enumerate(covered):
        if own := [word for word in its_words if first_piece[word] == piece]:
            # A piece may start several words. Following the highest of them cannot make a cycle.
            above = min(map(ancestors, own), key=len)
            result.append(next((first_piece[word] for word in above if word in first_piece), -1))
        else:
            result.append(first_piece[its_words[0]] if its_words else -1)
    return result
