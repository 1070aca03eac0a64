- role: system
  content: >-
    Classify the request. Reply with one of: AddToPlaylist, BookRestaurant, GetWeather, PlayMusic, RateBook,
    SearchCreativeWork, SearchScreeningEvent.
