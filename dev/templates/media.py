"""Generates the image, video and audio files that replace the templates' inputs."""

from pathlib import Path

import av
import numpy as np
from PIL import Image
from scipy.io import wavfile

IMAGE_SIZE = 64
FRAME_COUNT = 9  # valid for temporal compression by 4 and by 8
IMAGE_FILENAME = "generated.png"
VIDEO_FILENAME = "generated.mp4"
AUDIO_FILENAME = "generated.wav"
_FRAME_RATE = 16
_SAMPLE_RATE = 16_000
_AUDIO_SECONDS = 2


def _draw_frame(index: int) -> np.ndarray:
    """Return an RGB gradient with a white square whose position depends on `index`."""
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE)) * 255 // IMAGE_SIZE
    frame = np.stack([rows, columns, 255 - rows], axis=-1).astype(np.uint8)
    frame[8:32, 8 + index : 32 + index] = 255
    return frame


def _write_video(path: Path, waveform: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        video_stream = container.add_stream("h264", rate=_FRAME_RATE, width=IMAGE_SIZE, height=IMAGE_SIZE)
        audio_stream = container.add_stream("aac", rate=_SAMPLE_RATE, layout="mono")
        for index in range(FRAME_COUNT):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(_draw_frame(index))))
        samples = waveform[None, : _SAMPLE_RATE * FRAME_COUNT // _FRAME_RATE]
        audio_frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
        audio_frame.sample_rate = _SAMPLE_RATE
        container.mux([*audio_stream.encode(audio_frame), *video_stream.encode(), *audio_stream.encode()])


def write_input_files(input_directory: Path) -> None:
    input_directory.mkdir(parents=True, exist_ok=True)
    alpha = np.full((IMAGE_SIZE, IMAGE_SIZE), 255, np.uint8)
    alpha[16:48, 16:48] = 0  # Load Image returns this region as the inpainting mask
    Image.fromarray(np.dstack([_draw_frame(0), alpha])).save(input_directory / IMAGE_FILENAME)
    seconds = np.arange(_AUDIO_SECONDS * _SAMPLE_RATE) / _SAMPLE_RATE
    waveform = (8000 * np.sin(2 * np.pi * 440 * seconds)).astype(np.int16)
    wavfile.write(input_directory / AUDIO_FILENAME, _SAMPLE_RATE, waveform)
    _write_video(input_directory / VIDEO_FILENAME, waveform)
