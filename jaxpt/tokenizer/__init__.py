"""Tokenizers: loading every common kind, training one, and telling them apart by content."""

from jaxpt.tokenizer.load import load_tokenizer
from jaxpt.tokenizer.tokenizer import Tokenizer, train_tokenizer

__all__ = ["Tokenizer", "load_tokenizer", "train_tokenizer"]
