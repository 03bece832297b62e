"""Maps official templates to keys of `lookup.TEMPLATE_SPECS`. Call `comfyui.import_host` before importing this."""

from ..random_models import lookup
from .catalog import Template


def find_spec_keys(template: Template) -> list[str]:
    """Return the spec key of each denoiser in `template` that has one, including denoisers in bypassed branches."""
    return sorted(set(filter(None, map(lookup.find_spec_key, template.list_denoiser_filenames()))))
