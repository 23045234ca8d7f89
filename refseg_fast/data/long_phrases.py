"""How many of a split's expressions have more pieces than a pretrained text encoder is given."""

from refseg_fast.data.records import Split
from refseg_fast.terminal import numbered, say
from refseg_fast.text.tokenizer import Tokenizer

# In a larger split, the count is estimated from about this many.
MOST_IMAGES = 2000


def report_cut_pieces(split: Split, tokenizer: Tokenizer) -> None:
    """`split.report` can count only words."""
    if not tokenizer.has_pieces:
        return
    step = -(-split.image_count // MOST_IMAGES) or 1
    cut = step * sum(
        len(tokenizer.vocabulary.pieces(expression.sentence._replace(parents=())).ids) > tokenizer.max_words
        for image in range(0, split.image_count, step)
        for expression in split.scene(image).expressions
    )
    if cut:
        say(
            f"note: {split.name} has {'about ' if step > 1 else ''}{numbered(cut, 'expression[|s]')} cut to "
            f"{tokenizer.max_words} pieces, the limit that text.max_words sets"
        )
