"""Every guard on every family. The table in docs/models.md holds the expected results."""

import pytest

from safeguard.dev.environment import PINNED_HOST_DIRECTORY, ROOT, find_user_host
from safeguard.dev.random_models import SPECS
from safeguard.dev.templates import catalog, family_usage

from support.family_checks import YES, check_guards

MIN_USAGE_FRACTION = 0.85


def split_cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def read_documented_support():
    """Return each family's cells by guard. A row of the table lists its families in its first cell."""
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    table = page.partition("\n| Family |")[2].partition("\n\n")[0]
    guard_names, _, *rows = map(split_cells, table.splitlines())
    support = {}
    for family_names, *cells in rows:
        for family in family_names.split(", "):
            support[family] = dict(zip(guard_names, cells, strict=True))
    return support


DOCUMENTED_SUPPORT = read_documented_support()


def test_support_table_lists_every_family():
    assert DOCUMENTED_SUPPORT.keys() == SPECS.keys()


@pytest.mark.parametrize("family", SPECS)
def test_support_table_matches_guard_behavior(family):
    assert check_guards(family) == DOCUMENTED_SUPPORT.get(family)


@pytest.fixture(scope="module")
def runnable_templates(server):
    node_types = server.get("/object_info").json()
    return [template for template in catalog.load_templates() if not template.find_missing_node_types(node_types)]


@pytest.mark.skipif(
    find_user_host() != PINNED_HOST_DIRECTORY, reason="A newer host runs templates whose families have no spec."
)
def test_every_runnable_image_or_video_template_has_family(runnable_templates):
    assert runnable_templates
    for template in runnable_templates:
        assert template.media_type not in ("image", "video") or family_usage.find_spec_keys(template), template.name


def test_text_guards_cover_min_fraction_of_image_template_usage(runnable_templates):
    templates = [template for template in runnable_templates if template.category == "Image"]

    def is_covered(template):
        rows = [DOCUMENTED_SUPPORT[key] for key in family_usage.find_spec_keys(template) if key in SPECS]
        return rows and all(cell == YES for row in rows for cell in row.values())

    covered_usage = sum(template.usage for template in filter(is_covered, templates))
    fraction = covered_usage / sum(template.usage for template in templates)
    print(f"{fraction:.1%} of the usage of {len(templates)} templates")
    assert fraction >= MIN_USAGE_FRACTION
