"""The models that can draft with MTP, by their class."""

from mlx_lm.models import (
    deepseek_v3,
    gemma4,
    gemma4_text,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    llama,
    nemotron_h,
    prism_hadamard_qwen35,
    qwen3_5,
    qwen3_5_moe,
    qwen3_next,
)

from .bonsai import BONSAI
from .deepseek_v3 import DEEPSEEK_V3, GLM4_MOE_LITE, GLM_MOE_DSA
from .family import Family
from .gemma4 import GEMMA4
from .glm4_moe import GLM4_MOE
from .llama import LLAMA
from .nemotron_h import NEMOTRON_H
from .qwen3_5 import QWEN3_5
from .qwen3_next import QWEN3_NEXT
from .vlm import STREAM_MODELS

FAMILIES: dict[type, Family] = {
    llama.Model: LLAMA,
    qwen3_5.Model: QWEN3_5,
    qwen3_5_moe.Model: QWEN3_5,
    qwen3_next.Model: QWEN3_NEXT,
    prism_hadamard_qwen35.Model: BONSAI,
    nemotron_h.Model: NEMOTRON_H,
    glm4_moe.Model: GLM4_MOE,
    glm4_moe_lite.Model: GLM4_MOE_LITE,
    glm_moe_dsa.Model: GLM_MOE_DSA,
    deepseek_v3.Model: DEEPSEEK_V3,
    gemma4.Model: GEMMA4,
    gemma4_text.Model: GEMMA4,
    **{
        kind: Family(lambda model: model, None, {}, kind.new_head)
        for kind in STREAM_MODELS.values()
    },
}
