"""The setting that an unknown key was probably meant to be."""

import difflib

from headway.config.settings import Config

# What TRL and MaxText call a setting, where the spelling would lead to another one.
OTHER_NAMES = {
    "checkpoint.every": ("save_steps", "checkpoint_period"),
    "checkpoint.keep": ("save_total_limit", "max_num_checkpoints_to_keep"),
    "data.seq_len": ("max_length", "max_target_length"),
    "data.train_on": ("assistant_only_loss", "completion_only_loss", "sft_train_on_completion_only"),
    "lora.rank": ("r", "lora_r"),
    "optimizer.beta1": ("adam_b1",),
    "optimizer.beta2": ("adam_b2",),
    "optimizer.clip_norm": ("max_grad_norm", "gradient_clipping_threshold"),
    "optimizer.learning_rate": ("lr",),
    "optimizer.name": ("optim", "opt_type"),
    "precision.compute": ("bf16", "quantization"),
    "train.batch_size": ("gradient_accumulation_steps",),
    "train.eval_every": ("eval_steps",),
    "train.remat": ("gradient_checkpointing",),
}


def nearest(key: str) -> str:
    name = key.lower().rpartition(".")[2]

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, name, known.partition(".")[2]).ratio()

    renamed = (known for known, names in OTHER_NAMES.items() if name in names)
    return next(renamed, None) or max(Config().flat(), key=likeness)
