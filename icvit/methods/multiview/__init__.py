"""Pretraining without a teacher or prototypes: small views of a plane agree, and a regulariser keeps planes apart."""
