"""BLEU and chrF, by direction and by resource tier."""
