from safeguard.utils import result_lines


def test_consecutive_images_with_equal_lines_are_merged():
    clean = [result_lines.create_line("clean")]
    flagged = [result_lines.create_line("flagged"), result_lines.create_line("detail")]
    texts = [line["text"] for line in result_lines.label_image_lines([clean, clean, flagged, clean])]
    assert texts == ["Images 1 to 2: clean", "Image 3: flagged", "detail", "Image 4: clean"]
