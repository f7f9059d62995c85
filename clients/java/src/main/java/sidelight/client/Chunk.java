package sidelight.client;

import com.google.gson.JsonObject;
import java.util.Base64;
import java.util.Optional;

/** Some bytes of one file of a subscription, or else that file's end. */
public final class Chunk {
  private final JsonObject response;

  Chunk(JsonObject response) {
    this.response = response;
  }

  /** Resumes a subscription just after this chunk. */
  public String cursor() {
    return response.get("cursor").getAsString();
  }

  /** The Source, which names the run, the task and the file. */
  public JsonObject source() {
    return response.getAsJsonObject("source");
  }

  /** The bytes, of which an end has none. */
  public byte[] data() {
    JsonObject data = response.getAsJsonObject("data");
    return data == null ? new byte[0] : Base64.getDecoder().decode(data.get("data").getAsString());
  }

  /** The End, if the file ends here. */
  public Optional<JsonObject> end() {
    return Optional.ofNullable(response.getAsJsonObject("end"));
  }
}
