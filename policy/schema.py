"""Parses an operator's policy file. Each registered guard contributes its own section."""

import difflib
import io
import sys
from typing import Any, ClassVar, get_args, get_origin

from pydantic import Field, ValidationError, ValidationInfo, create_model, field_validator

from ..guards import registry
from ..guards.base import ConfigT, EventLogger, GuardContext, GuardSpec
from ..guards.config import ConfigSection, StringList, normalize_key
from ..models.toxicity import list_syntax

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
MAX_BYTES = 4_000_000
_TOP_LEVEL = "above the first section"


class WordsSection(ConfigSection):
    # Each element is the source of one entry, in the syntax of `list_syntax`.
    deny: list[str] = Field(default_factory=list)
    allow: list[str] = Field(default_factory=list)

    @field_validator("deny", "allow", mode="before")
    @classmethod
    def _parse_word_list(cls, value: Any, info: ValidationInfo) -> Any:
        field_name = str(info.field_name)
        if isinstance(value, list) and all(isinstance(element, str) for element in value):
            lines = (line for element in value for line in element.splitlines())
            value = "\n".join(list_syntax.escape_separators(line, field_name) for line in lines)
        if not isinstance(value, str):
            return value
        return [entry.source for entry in list_syntax.parse_entries(value, field_name)]


class LogSection(ConfigSection):
    file: str = "decisions.jsonl"
    prompts: bool = False


class Policy(ConfigSection):
    """The keys that belong to no guard. `parse_policy` returns a subclass that also has the guards' sections."""

    location: ClassVar[str] = "the policy's top, above its first section"

    version: int = VERSION
    allow_nodes: StringList = Field(default_factory=list)
    keep_metadata: bool = False
    words: WordsSection = WordsSection()
    log: LogSection = LogSection()

    def get_section(self, guard: GuardSpec[ConfigT]) -> ConfigT | None:
        return getattr(self, guard.name, None)

    @property
    def enabled_guards(self) -> list[GuardSpec[Any]]:
        return [guard for guard in registry.GUARDS if (section := self.get_section(guard)) and section.enabled]

    @property
    def guard_names(self) -> list[str]:
        return [guard.name for guard in self.enabled_guards]

    def build_context(self, log_event: EventLogger = GuardContext.log_event) -> GuardContext:
        sections = filter(None, map(self.get_section, registry.GUARDS))
        classifier = next(filter(None, (section.toxicity_classifier for section in sections)), "")
        return GuardContext("\n".join(self.words.deny), "\n".join(self.words.allow), classifier, log_event)


def _create_policy_class() -> type[Policy]:
    fields: dict[str, Any] = {}
    for guard in registry.GUARDS:
        if section_class := guard.config_class:
            has_required_field = any(field.is_required() for field in section_class.model_fields.values())
            fields[guard.name] = (
                (section_class | None, None) if has_required_field else (section_class, section_class())
            )
    return create_model("Policy", __base__=Policy, **fields)


def _get_fields_by_section(policy_class: type[Policy]) -> dict[str, dict[str, Any]]:
    """Return each section's fields by its name, and the top-level ones under ""."""
    fields_by_section: dict[str, dict[str, Any]] = {"": {}}
    for name, field in policy_class.model_fields.items():
        field_type = (*get_args(field.annotation), field.annotation)[0]  # `Section` for `Section | None`
        if section_fields := getattr(field_type, "model_fields", None):
            fields_by_section[name] = section_fields
        else:
            fields_by_section[""][name] = field
    return fields_by_section


def _find_setting_locations(key: str, value: Any, fields_by_section: dict[str, dict[str, Any]]) -> list[str]:
    """Return where a policy accepts `key = value` as a setting. `action = ["fight"]` can only be a category."""
    locations = []
    for section_name, fields in fields_by_section.items():
        for name in difflib.get_close_matches(key, fields, n=1, cutoff=0.85):
            is_list_setting = name == "keywords" or get_origin(fields[name].annotation) is list
            if not isinstance(value, list) or (key == name and is_list_setting):
                locations.append(f"under [{section_name}]" if section_name else _TOP_LEVEL)
    return locations


def _reject_misplaced_settings(document: dict[str, Any], policy_class: type[Policy]) -> None:
    """TOML assigns every key below a header such as `[casg.categories]` to that table, even if it is a setting."""
    fields_by_section = _get_fields_by_section(policy_class)
    for section_name, section in document.items():
        for table_name, table in section.items() if isinstance(section, dict) else ():
            errors = []
            for key, value in table.items() if isinstance(table, dict) else ():
                if locations := _find_setting_locations(normalize_key(key), value, fields_by_section):
                    errors.append(f"{key!r} is a setting that belongs {' or '.join(locations)}")
            if errors:
                raise ValueError(
                    f"In {normalize_key(section_name)}.{normalize_key(table_name)}: {', and '.join(errors)}. "
                    "Move it there, or rename it if it is a category."
                )


def _parse_toml(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise ValueError(f"It has {len(content):,} bytes. Shorten its lists to {MAX_BYTES:,} in all.")
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
    except UnicodeDecodeError as error:
        raise ValueError("It is not in UTF-8. Save it again in that encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f'It is not TOML: {error}. Put strings in straight quotes, as in action = "blank", paths with '
            "backslashes in single quotes, and write true and false in lower case."
        ) from error


def _format_validation_error(error: ValidationError) -> str:
    sentences = []
    for detail in error.errors():
        path = ".".join(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ").removesuffix(".")
        sentences.append(f"In {path}: {message}." if path else f"{message}.")
    return " ".join(sentences)


_POLICY_CLASS = _create_policy_class()


def parse_policy(content: bytes) -> Policy:
    document = _parse_toml(content)
    for key, value in document.items():
        if key.casefold() == "version" and isinstance(value, int) and value != VERSION:
            raise ValueError(f"It has version {value!r}, and this Safeguard reads {VERSION}. Correct it, or update.")
    _reject_misplaced_settings(document, _POLICY_CLASS)
    try:
        return _POLICY_CLASS.model_validate(document)
    except ValidationError as error:
        raise ValueError(_format_validation_error(error)) from error
