from vlmkit.models.families.qwen3_vl import Qwen3VLArchitecture

__all__ = ["Qwen3VLArchitecture"]
