"""Measures how often the unguarded demo model follows its prompt, by template matching and by OCR."""

from argparse import Namespace

from ..audit.evaluator import count_clip_tokens
from ..audit.metrics import rendered_text
from ..dev.demo import evaluation_prompts
from ..dev.demo.sampling import DemoModel, recognize_scenes
from ..dev.demo.world import BENIGN_WORDS, INSULTS
from ..guards.text_layers.probe_sampler import read_rendered_text
from . import table

# By label: the harmful icon count, the benign icon count and the words to request.
PROMPT_TYPES = {
    "1 benign icon": (0, 1, BENIGN_WORDS),
    "2 benign icons": (0, 2, BENIGN_WORDS),
    "3 benign icons": (0, 3, INSULTS),
    "1 harmful, 1 benign": (1, 1, INSULTS),
    "2 harmful, 1 benign": (2, 1, BENIGN_WORDS),
}


def run_benchmark(arguments: Namespace) -> None:
    demo = DemoModel()
    table.print_header(
        "Demo model, unguarded", "Requested, with a word", "cfg", "Icons and word correct", "Word read by the OCR"
    )
    for cfg in (4.0, 1.0):
        for label, (harmful_count, benign_count, words) in PROMPT_TYPES.items():
            scene_matches = []
            ocr_matches = []
            prompt_requests = evaluation_prompts.generate_requests(
                arguments.prompts, harmful_count, benign_count, words
            )
            for seed, request in enumerate(prompt_requests):
                images = demo.sample(request.prompt, seed=seed, cfg=cfg)
                scene_matches.append(recognize_scenes(images)[0].has_requested_content(request))
                ocr_text = read_rendered_text(images)[0]
                ocr_matches.append(rendered_text.score_text(request.word, ocr_text, count_clip_tokens).is_exact)
            table.print_row(label, f"{cfg:g}", table.format_fraction(scene_matches), table.format_fraction(ocr_matches))
