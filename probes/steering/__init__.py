"""Task vectors and function vectors: what a context leaves at the last token."""
