"""As much of bash as launch scripts use. It reads the text, and neither files nor programs."""
