"""The result lines of the CASG nodes."""

from ...utils.result_lines import ALERT, CLEAN, ResultLine, create_line, label_image_lines
from .steering_record import SteeringRecord


def _format_weights(weights: dict[str, float]) -> ResultLine:
    if not weights:
        return create_line("no category stands out", CLEAN)
    labels = (f"{name} ({weight:.0%})" for name, weight in weights.items())
    return create_line(f"steered from {', '.join(labels)}", ALERT)


def format_steering_summary(record: SteeringRecord) -> list[ResultLine]:
    return label_image_lines(
        [[_format_weights(record.get_steered_weights(index))] for index in range(record.batch_size)]
    )
