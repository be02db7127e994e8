"""What a finetuned model predicts."""
