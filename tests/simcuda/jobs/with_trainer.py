import transformers
from report import report

config = transformers.BertConfig(num_hidden_layers=2)
samples = [{"input_ids": [1] * 256, "attention_mask": [1] * 256, "labels": 0}] * 96
arguments = transformers.TrainingArguments(
    "trained", per_device_train_batch_size=32, num_train_epochs=1, save_strategy="no", report_to="none"
)
model = transformers.AutoModelForSequenceClassification.from_config(config)
assert transformers.Trainer(model, arguments, train_dataset=samples).train().global_step == 3
report()
