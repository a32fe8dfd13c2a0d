"""The U-Net and DeepCell backbones, as pure functions of their weights."""
