"""The base classes and field types of a policy's sections."""

import difflib
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from ..utils import lists


def normalize_key(key: str) -> str:
    return key.casefold().replace("-", "_").replace(" ", "_")


def create_choice_validator(*choices: str) -> AfterValidator:
    """Return a validator that maps a value to the one of `choices` that it equals, ignoring letter case."""

    def match_choice(value: str) -> str:
        for choice in choices:
            if choice.casefold() == value.strip().casefold():
                return choice
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")

    return AfterValidator(match_choice)


def _split_string(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    lines = (lists.strip_comment(line) for _, line in lists.split_lines(value, "the list"))
    return [entry for line in lines for entry in lists.split_entries(line)]


# An array of strings, or one string with commas or line breaks between its entries.
StringList = Annotated[list[str], BeforeValidator(_split_string)]


class ConfigSection(BaseModel):
    """A TOML table. Its field names are the keys of users' policy files."""

    # Strict, so that "false" in quotes, or 1 for true, is an error.
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)
    location: ClassVar[str] = "this section"  # for error messages

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise ValueError("it must be a section, with its name in square brackets and its settings below")
        normalized = {normalize_key(key): value for key, value in table.items()}
        if len(normalized) < len(table):
            raise ValueError("a setting is given twice, in two spellings")
        for key in normalized:
            if key not in cls.model_fields:
                close_keys = difflib.get_close_matches(key, cls.model_fields, n=1)
                hint = f" Did you mean {close_keys[0]!r}?" if close_keys else ""
                raise ValueError(f"{key!r} is no setting of {cls.location}.{hint} It has {', '.join(cls.model_fields)}")
        return normalized


class GuardConfig(ConfigSection):
    """A guard's section of a policy. If it has a required field, the guard is off while the section is absent."""

    enabled: bool = True

    @property
    def toxicity_classifier(self) -> str:
        """The classifier that this section selects for all guards that classify text, or "" for the default."""
        return ""
