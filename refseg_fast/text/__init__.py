"""From text to what a model reads: words, trees, ids and word vectors."""
