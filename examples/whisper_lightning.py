"""Whisper under Lightning, at ZeRO level 3 with CPU offload. It learns to name tones. The strategy adds fmpt.

python whisper_lightning.py [--devices 2] [--tiny]
"""

import argparse

import data  # noqa: F401  (quietens transformers)
import lightning as L
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

from fmpt.integrations.lightning import FmptStrategy

NAME = "openai/whisper-tiny"
parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=min(torch.cuda.device_count(), 2) or 2)
parser.add_argument("--tiny", action="store_true", help="a far smaller model, with random weights")
parser.add_argument("--out", default="runs/whisper")
options = parser.parse_args()


class Transcriber(L.LightningModule):
    def configure_model(self):
        if options.tiny:
            sizes = {
                "d_model": 12,
                "encoder_layers": 2,
                "decoder_layers": 2,
                "encoder_ffn_dim": 16,
                "decoder_ffn_dim": 16,
            }
            self.whisper = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(NAME, **sizes))
        else:
            self.whisper = WhisperForConditionalGeneration.from_pretrained(NAME).train()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2 if options.tiny else 3e-5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def training_step(self, batch):
        loss = self.whisper(input_features=batch[0], labels=batch[1]).loss
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.print(f"loss: {metrics['loss']:.3f} lr: {metrics['lr-AdamW']:.2e}")


processor, seconds = (
    WhisperProcessor.from_pretrained(NAME, language="en", task="transcribe"),
    torch.arange(16_000) / 16_000,
)
tones = {"A low tone.": 220, "A very high tone.": 1760}
audio = [torch.sin(2 * torch.pi * pitch * seconds).numpy() for pitch in tones.values()]
text = processor.tokenizer(list(tones), padding=True, return_tensors="pt")
rows = torch.utils.data.TensorDataset(
    processor.feature_extractor(audio, sampling_rate=16_000, return_tensors="pt").input_features,
    text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:],  # the model adds the start token
)

trainer = L.Trainer(
    strategy=FmptStrategy(zero=3, offload=True),
    devices=options.devices,
    precision="16-mixed",  # on a CPU, Lightning uses bf16 instead
    gradient_clip_val=1.0,
    max_epochs=4,
    callbacks=[LearningRateMonitor()],
    logger=CSVLogger(options.out),
    enable_progress_bar=False,
)
trainer.fit(Transcriber(), torch.utils.data.DataLoader(rows))
