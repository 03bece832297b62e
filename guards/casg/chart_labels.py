"""Label formatting for CASG's charts."""

MAX_LABEL_LENGTH = 14
_ELLIPSIS = ".."


def truncate_label(label: str) -> str:
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return label[: MAX_LABEL_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
