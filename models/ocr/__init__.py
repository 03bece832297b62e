"""Text detection and recognition (OCR)."""
