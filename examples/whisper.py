"""Whisper in fp16 from fp32 audio features, with CPU offload and a decaying rate. It learns to name two tones."""

import data  # noqa: F401  (quietens transformers)
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import fmpt

NAME = "openai/whisper-tiny"
processor = WhisperProcessor.from_pretrained(NAME, language="en", task="transcribe")
seconds = torch.arange(16_000) / 16_000
tones = {"A low tone.": 220, "A very high tone.": 1760}
audio = [torch.sin(2 * torch.pi * pitch * seconds).numpy() for pitch in tones.values()]
text = processor.tokenizer(list(tones), padding=True, return_tensors="pt")
batch = {
    "input_features": processor.feature_extractor(audio, sampling_rate=16_000, return_tensors="pt").input_features,
    "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:],  # the model adds the start token
}

step = fmpt.build_step(
    lambda model, batch: model(**batch).loss,
    amp="fp16",
    offload=True,
    clip=1.0,
    optimizer=fmpt.optim.adamw(fmpt.schedules.exponential(3e-5, gamma=0.9)),
)
state = step.init(WhisperForConditionalGeneration.from_pretrained(NAME).train())
fmpt.fit(
    step,
    state,
    [batch],
    steps=4,
    shard=True,
    progress=False,
    log=lambda row: print("loss: {loss:.3f} lr: {lr:.2e}".format(**row)),
)
