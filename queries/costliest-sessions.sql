-- The 20 sessions that cost the most, of those whose cost is known
SELECT service, session_id, start_time, turns, input_tokens, output_tokens, cost_usd
FROM sessions
WHERE cost_usd IS NOT NULL AND (service, session_id) IN (FROM production)
ORDER BY cost_usd DESC, session_id
LIMIT 20
