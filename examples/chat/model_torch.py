import torch
from transformers import AutoModelForCausalLM


def build():
    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)


def call_model(model, input_ids, attention_mask):
    tokens = model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=3, do_sample=False)
    return tokens[:, input_ids.shape[1] :]
