- role: system
  content: |-
    Assess the message. Reply with a JSON object that has these keys, and nothing else.
    urgency: low, medium or high.
    sentiment: positive, neutral or negative.
    categories: a list of those that apply, from cleaning_services_scheduling, customer_feedback_and_complaints, emergency_repair_services, facility_management_issues, general_inquiries, quality_and_safety_concerns, routine_maintenance_requests, specialized_cleaning_services, sustainability_and_environmental_practices, training_and_support_requests.
