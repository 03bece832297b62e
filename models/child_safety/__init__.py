"""The rule on minors: its entry points in `minors`, and its term lists, normalization, word senses and negation."""
