from refseg_fast.ops.cases import variants

# The operators over words and their masks, which have a kernel on every backend.
WORD_VARIANTS = tuple(variants("cuda"))
