def is_short(case, transcript):
    return len(transcript.output) < 20
