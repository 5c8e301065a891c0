"""GLM-4V's rotary position index on synthetic batches. `conf/sweep/rope_index.yaml` sweeps it.

The function reads token types and grid sizes alone, so it needs no weights and no pixels.
"""

from typing import Any

import torch
from transformers.models.glm4v.configuration_glm4v import Glm4vConfig
from transformers.models.glm4v.modeling_glm4v import Glm4vModel

TEXT, IMAGE, VIDEO = 0, 1, 2
IMAGE_SIDE, FRAME_SIDE, FRAMES = 8, 4, 4  # in tokens, once patches are merged
TOKENS_PER_PAIR = 2048  # a row has one image and one video for each stretch of this length

# Text tokens mark where each image, video and frame begins and ends, and give a frame's time.
_FRAME = [TEXT, *[VIDEO] * FRAME_SIDE**2, TEXT, TEXT]
PAIR = [TEXT, *[IMAGE] * IMAGE_SIDE**2, TEXT, TEXT, *_FRAME * FRAMES, TEXT]

CONFIG = Glm4vConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1})
with torch.device("meta"):
    get_rope_index = Glm4vModel(CONFIG).get_rope_index


def batch(tokens: int, path: str, rows: int, device: str) -> dict[str, torch.Tensor]:
    """Every second row is padded on the left by a quarter of its length."""
    if path not in ("text", "multimodal"):
        raise ValueError(f"path is text or multimodal, not {path}")
    padding = [tokens // 4 * (row % 2) for row in range(rows)]
    mask = torch.arange(tokens) >= torch.tensor(padding).unsqueeze(1)
    words = torch.randint(CONFIG.image_start_token_id, (rows, tokens))
    inputs = {
        "input_ids": words * mask,
        "attention_mask": mask.long(),
        "mm_token_type_ids": torch.full((rows, tokens), TEXT, dtype=torch.int32),
    }
    if path == "multimodal":
        _add_media(inputs, padding, pairs=max(1, tokens // TOKENS_PER_PAIR))
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def _add_media(inputs: dict[str, torch.Tensor], padding: list[int], pairs: int) -> None:
    types = inputs["mm_token_type_ids"]
    for row, first in zip(types, padding, strict=True):
        stretch = (len(row) - first) // pairs
        for number in range(pairs):
            start = first + number * stretch + int(torch.randint(stretch - len(PAIR) + 1, ()))
            row[start : start + len(PAIR)] = torch.tensor(PAIR)
    inputs["input_ids"][types != TEXT] = CONFIG.image_token_id
    merge, count = CONFIG.vision_config.spatial_merge_size, pairs * len(padding)
    image, frame = IMAGE_SIDE * merge, FRAME_SIDE * merge
    inputs["image_grid_thw"] = torch.tensor([[1, image, image]] * count)
    inputs["video_grid_thw"] = torch.tensor([[FRAMES, frame, frame]] * count)


def check_shapes(output: Any, tokens: int, rows: int) -> str | None:
    """A time, a height and a width for each token, and one offset for each row."""
    found = [tuple(tensor.shape) for tensor in output]
    expected = [(3, rows, tokens), (rows, 1)]
    return None if found == expected else f"the shapes are {found}, not {expected}"
