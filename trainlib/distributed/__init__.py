"""The accelerator, launchers, collectives, unwrapping and FSDP."""
