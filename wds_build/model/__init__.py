"""`--model`: a checkpoint's tokenizer, chat template and image side."""
