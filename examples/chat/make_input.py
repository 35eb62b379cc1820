"""Write prompt.npz: one question, in the model's chat template."""

import numpy as np
from transformers import AutoTokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
np.savez("prompt.npz", **tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="np"))
