"""What decides the expected answers. The first prompts leave it out, and no model is ever shown this file."""

BANKING = {
    "cards": ["card_arrival", "card_about_to_expire", "contactless_not_working", "apple_pay_or_google_pay"],
    "security": ["lost_or_stolen_phone", "compromised_card", "card_swallowed", "transaction_charged_twice"],
    "payments": ["pending_transfer", "failed_transfer", "top_up_failed", "declined_card_payment"],
    "accounts": ["edit_personal_details", "change_pin", "verify_my_identity", "age_limit"],
    "retention": ["terminate_account", "card_payment_fee_charged", "transfer_fee_charged", "exchange_charge"],
}
ASSISTANT = {
    "日程": ["alarm/set_alarm", "reminder/set_reminder", "BookRestaurant"],
    "出行": ["weather/find", "SearchScreeningEvent"],
    "娱乐": ["PlayMusic", "SearchCreativeWork"],
    "资料": ["AddToPlaylist", "RateBook", "reminder/show_reminders", "alarm/show_alarms"],
    "人工": ["alarm/cancel_alarm", "reminder/cancel_reminder"],
}
# It shares no intent with BANKING, and so no case.
TUNING = {
    "cash": ["atm_support", "declined_cash_withdrawal", "cash_withdrawal_charge", "top_up_by_cash_or_cheque"],
    "travel": ["exchange_rate", "fiat_currency_support", "country_support", "card_acceptance"],
    "disputes": ["request_refund", "card_payment_not_recognised", "wrong_amount_of_cash_received", "cancel_transfer"],
    "sales": ["getting_spare_card", "get_disposable_virtual_card", "visa_or_mastercard", "automatic_top_up"],
    "compliance": ["verify_source_of_funds", "beneficiary_not_allowed", "top_up_limits", "pin_blocked"],
}
# The search term is the first of these slots that a request has.
SEARCH_TERM = ["location_name", "movie_name", "object_location_type", "movie_type", "object_type"]
