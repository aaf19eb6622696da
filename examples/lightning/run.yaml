# A LightningModule as it is. Its steps, optimizer and scheduler are its own.
# Needs: pip install lightning scikit-learn
model: {_target_: wines.Classifier, width: 32, lr: 1e-2}
data:
  train: {_target_: wines.wines, split: train}
  val: {_target_: wines.wines, split: val}
  batch_size: 16
train: {epochs: 10}
