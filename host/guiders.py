"""The direction in which ComfyUI's guiders apply each conditioning."""

from comfy.samplers import CFGGuider


def get_cfg(guider: CFGGuider) -> float:
    """Return the scale for the image or video. LTX's audio-video guider stores the larger of its two in `cfg`."""
    return getattr(guider, "video_cfg", guider.cfg)


def _get_neutral_cfg1(dual_guider: CFGGuider) -> float:
    """Return the `cfg1` at which DualCFGGuider gives its middle conditioning a weight of 0."""
    return 1 if dual_guider.nested else dual_guider.cfg2


def is_negative(guider: CFGGuider, cond_name: str) -> bool:
    """Return whether guidance moves away from the conditioning `cond_name`."""
    if cond_name == "middle" and hasattr(guider, "cfg1"):
        return bool(guider.cfg1 > _get_neutral_cfg1(guider))
    negative_cfg = getattr(guider, "cfg2", get_cfg(guider))
    return ("negative" in cond_name or "uncond" in cond_name) and bool(negative_cfg >= 1)


def is_guided_toward_other_cond(guider: CFGGuider) -> bool:
    """Return whether guidance moves toward a conditioning other than the positive one."""
    if hasattr(guider, "cfg1"):
        return bool(guider.cfg2 < 1 or guider.cfg1 < _get_neutral_cfg1(guider))
    return not get_cfg(guider) >= 1  # Also true for NaN.
