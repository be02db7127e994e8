"""The page that `icvit report` writes: measurements, the pictures made of them, and the HTML."""
