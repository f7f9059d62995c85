package sidelight.client;

import com.google.gson.JsonObject;
import java.util.Base64;
import java.util.StringJoiner;

/** How a task ended. */
public final class Result {
  private final JsonObject json;

  Result(JsonObject json) {
    this.json = json;
  }

  /** A name such as {@code CAUSE_SUCCEEDED} or {@code CAUSE_OUT_OF_MEMORY}. */
  public String cause() {
    return json.getAsJsonObject("outcome").get("cause").getAsString();
  }

  /** Whether it neither succeeded nor was killed on request. */
  public boolean failed() {
    return json.getAsJsonObject("outcome").get("failed").getAsBoolean();
  }

  /** One sentence with the evidence, for people. */
  public String summary() {
    return json.getAsJsonObject("outcome").get("summary").getAsString();
  }

  /** Every byte of the file. It throws rather than give a part. */
  public byte[] stdout() {
    return whole("stdout");
  }

  /** Every byte of the file. It throws rather than give a part. */
  public byte[] stderr() {
    return whole("stderr");
  }

  /** The whole GetResultResponse, with the run's figures. */
  public JsonObject json() {
    return json;
  }

  private byte[] whole(String file) {
    JsonObject tail = json.getAsJsonObject(file);
    String remedy = "read it with output(), or take the part that is here from json()";
    if (!(tail == null ? json : tail).get("complete").getAsBoolean()) {
      var message = new StringJoiner(" ").add(file + " is not whole; " + remedy + ".");
      json.getAsJsonArray("missing").forEach(sentence -> message.add(sentence.getAsString()));
      throw new SidelightException("DATA_LOSS", message.toString());
    }
    if (tail != null && tail.get("offset").getAsLong() != 0) {
      throw new SidelightException("OUT_OF_RANGE", file + " is longer than tail_bytes; " + remedy);
    }
    return tail == null ? new byte[0] : Base64.getDecoder().decode(tail.get("data").getAsString());
  }
}
