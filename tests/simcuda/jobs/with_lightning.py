import lightning
import torch
import torchvision
from report import report


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torchvision.models.resnet18()

    def training_step(self, batch, index):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_end(self):
        report()


if __name__ == "__main__":
    samples = [(torch.zeros(3, 224, 224), 0)] * 192
    trainer = lightning.Trainer(accelerator="gpu", max_epochs=1, enable_progress_bar=False)
    trainer.fit(Classifier(), torch.utils.data.DataLoader(samples, batch_size=64, num_workers=1, pin_memory=True))
    assert trainer.global_step == 3
