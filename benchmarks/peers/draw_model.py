"""A folder with transformers' random weights: `python -m benchmarks.peers.draw_model CONFIG FOLDER`."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

if __name__ == "__main__":
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(sys.argv[1])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(torch.bfloat16)
    model.save_pretrained(sys.argv[2])
    print(model.num_parameters())
