# LoRA, with the frozen linear layers held in 4 bits. Needs the extra `qlora`.
method: qlora
