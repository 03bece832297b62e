"""Detection of offensive words and sentences in text."""
