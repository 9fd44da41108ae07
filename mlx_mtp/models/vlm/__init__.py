"""The families that mlx-lm lacks and mlx-vlm has. mlx-vlm is imported only when one is loaded."""

from .adapter import StreamModel, VlmModel
from .deepseek_v4 import DeepseekV4, DSpark
from .glm5_next import Glm5Next
from .qwen4 import Qwen4

# Those whose own heads draft, by mlx-vlm's name for the family.
STREAM_MODELS: dict[str, type[StreamModel]] = {
    **dict.fromkeys(("qwen4_exp", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), Qwen4),
    "deepseek_v4": DeepseekV4,
    "glm5_next": Glm5Next,
}

__all__ = ["STREAM_MODELS", "DSpark", "Qwen4", "StreamModel", "VlmModel"]
