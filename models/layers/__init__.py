"""The layers that the families share: attention, MLP, MoE, linear, norm and LM head."""
