"""Running a trained network: scoring, labelling, embedding and exporting."""
