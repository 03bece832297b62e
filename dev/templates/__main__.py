"""Runs the matching templates and prints their tracebacks. `run.py bench editor` prints the totals."""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

from .. import browser
from . import catalog, evaluation, runner

_TRACEBACK_FRAME_COUNT = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name_pattern", help="regex, searched in template names")
    parser.add_argument("--cache-directory", type=Path, required=True, help="stores protected graphs between runs")
    arguments = parser.parse_args()
    arguments.cache_directory.mkdir(parents=True, exist_ok=True)
    with runner.start_server() as server:
        template_runner = runner.TemplateRunner(server)
        templates = {
            arguments.cache_directory / f"{template.name}.json": template
            for template in catalog.load_templates(name_pattern=arguments.name_pattern)
            if not template.find_missing_node_types(template_runner.declarations)
        }
        uncached_paths = [path for path in templates if not path.exists()]
        if uncached_paths:
            with browser.open_editor(server) as editor:
                for path in uncached_paths:
                    protected = evaluation.protect_workflow(editor, templates[path].workflow)
                    path.write_text(json.dumps(asdict(protected)))
        for path, template in templates.items():
            protected = evaluation.ProtectedGraph(**json.loads(path.read_bytes()))
            start_time = time.monotonic()
            result = template_runner.run_template(protected)
            differences = " ".join(f"{difference:.1e}" for difference in result.differences)
            print(f"{template.name}: {result.status.value} in {time.monotonic() - start_time:.0f} s {differences}")
            lines = protected.list_warnings() + result.details + result.traceback[-_TRACEBACK_FRAME_COUNT:]
            for line in filter(None, lines):
                print(f"    {line.rstrip()}")


if __name__ == "__main__":
    main()
