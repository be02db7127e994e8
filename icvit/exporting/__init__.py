"""What icvit writes for other programs: models in their formats, model cards and embedding tables."""
