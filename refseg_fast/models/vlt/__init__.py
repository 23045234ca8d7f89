"""The Vision-Language Transformer (Ding et al., ICCV 2021)."""
